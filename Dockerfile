# Not yet built or run: no container engine was at hand. docs/reference/deployment.md has the commands.
FROM python:3.12-bookworm AS build
# For a GPU, name the index of a CUDA build of torch instead.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=otel
RUN python -m venv /opt/kvgrove \
    && /opt/kvgrove/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
COPY . /source
RUN /opt/kvgrove/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.12-slim-bookworm
# The CPU kernels link to OpenMP, and Triton compiles its launcher when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data --create-home kvgrove
COPY --from=build /opt/kvgrove /opt/kvgrove
ENV PATH=/opt/kvgrove/bin:$PATH \
    HF_HOME=/data/models \
    KVGROVE_DATA_DIR=/data/kvgrove \
    KVGROVE_HOST=0.0.0.0
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["kvgrove"]
CMD ["serve"]
