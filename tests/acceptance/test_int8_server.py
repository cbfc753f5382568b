"""int8 and int4 through a real server."""

import pytest

from kvgrove.models.folder.identity import CheckpointHash
from tests.cluster.parallel import body, client_of
from tests.models.running import random_tokens
from tests.serving import serve

pytestmark = pytest.mark.acceptance


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_two_ranks_serve_it_with_fp8_kv_under_a_fingerprint_of_its_own(tiny_model, tmp_path, name):
    flags = ("--served-model-name", "tiny", "--device", "cpu", "--kv-cache-tokens", 1024)
    flags += ("--quantization", name, "--kv-cache-dtype", "fp8", "--tensor-parallel-size", 2)
    plain = CheckpointHash(tiny_model).result()
    with serve(tiny_model, tmp_path, *flags) as server, client_of(server) as client:
        cold, warm, refused = (
            client.post("/v1/completions", json=body(random_tokens(40), 8, system_fingerprint=pin))
            for pin in (None, f"{plain}-{name}", plain)
        )
        assert f"with {name} matrices" in server.log()
    assert cold.json()["system_fingerprint"] == f"{plain}-{name}"
    assert warm.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 39
    assert warm.json()["choices"] == cold.json()["choices"]
    assert refused.status_code == 412
