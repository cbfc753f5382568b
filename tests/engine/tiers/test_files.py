"""What the files on disk give away."""

import stat

from kvgrove.engine.tiers import files
from kvgrove.protocol import TierTerms
from tests.engine.tiers.driving import Tiered, prompt
from tests.engine.tiers.leaks import leaks, secrets_of

TENANT = "tenant-with-a-telling-id"
SESSION = "session-with-a-telling-id"


def test_files_show_no_kv_token_session_or_tenant(tiny_model, tmp_path, monkeypatch):
    def stored(folder):
        engine = Tiered(tiny_model, tmp_path / folder, {TENANT: TierTerms(key=b"k" * 32)})
        engine.one(prompt(1), TENANT, session_id=SESSION)
        return engine

    secrets = secrets_of(tiny_model, prompt(1), SESSION) | {"tenant": [TENANT.encode()]}
    engine, twin = stored("first"), stored("second")
    (path,), (twins_path,) = engine.files(), twin.files()
    assert leaks(engine.folder, secrets) == set()
    assert path.read_bytes().startswith(b"kvgrove\x01")
    assert path.name != twins_path.name
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]

    monkeypatch.setattr(files, "_seal", lambda key, bound_to, data: map(bytes, data))
    assert leaks(stored("unsealed").folder, secrets) == {"KV", "text"}
