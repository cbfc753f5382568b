"""Sends each call to an OpenTelemetry collector. It needs the `otel` extra."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvgrove.api.http.calls import Call

_PHASES = ("prepare", "queue", "prefill", "output")
_EXPORT_SECONDS = 3


class Spans:
    """Makes a call's spans from its record once it has ended, so they cost nothing per token."""

    def __init__(self, endpoint: str) -> None:
        resource = Resource.create({SERVICE_NAME: "kvgrove"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("kvgrove")

    def __call__(self, call: Call) -> None:
        began_ns = round(call.started_at * 1e9)
        span = self._tracer.start_span(
            f"{call.method} {call.route}".strip(),
            TraceContextTextMapPropagator().extract({"traceparent": call.traceparent}),
            SpanKind.SERVER,
            {
                "http.request.method": call.method,
                "http.route": call.route,
                "http.response.status_code": call.status,
                **{f"kvgrove.{name}": value for name, value in call.facts().items()},
            },
            start_time=began_ns,
        )
        record, at_ns = call.record, began_ns
        if call.status >= 500 or (record and record.status == "failed"):
            span.set_status(StatusCode.ERROR)
        for phase in _PHASES if record and record.timings else ():
            child = self._tracer.start_span(phase, set_span_in_context(span), start_time=at_ns)
            at_ns += round(float(call.facts()[f"{phase}_ms"]) * 1e6)
            child.end(at_ns)
        span.end(max(began_ns + round(call.seconds * 1e9), at_ns))

    def close(self) -> None:
        """Send what is left. It blocks."""
        self._provider.shutdown()
