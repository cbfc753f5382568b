import pytest

from kvgrove.errors import StartError
from kvgrove.gateway.jobs.warmup.files import read_scripts

SCRIPT = """
[[prompts]]
publish = true
system_file = "parts/system.md"
tools_file = "parts/tools.json"
messages = [{ role = "user", content_file = "parts/system.md" }]
"""
FILES = {
    "agent.toml": SCRIPT,
    "parts/system.md": "Café\n\nrules\n",
    "parts/tools.json": f'[\n{{"z": {10**30}, "a": 1}}]',
}


def saved(folder, files, encoding="utf-8", newline="\n"):
    (folder / "parts").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text, encoding, newline=newline)
    return str(folder / "agent.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_beside_the_script_are_read_however_they_were_saved(tmp_path, encoding, newline):
    (script,) = read_scripts([saved(tmp_path, FILES, encoding, newline)])
    (prompt,) = script.prompts
    assert (script.name, prompt.system) == ("agent", FILES["parts/system.md"])
    assert prompt.messages == [{"role": "user", "content": prompt.system}]
    assert list(prompt.tools[0].items()) == [("z", 10**30), ("a", 1)]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"agent.toml": SCRIPT.replace("system.md", "absent.md")}, "Cannot read .*absent.md"),
        ({"agent.toml": SCRIPT + 'system = "x"'}, "both `system` and `system_file`"),
        ({"agent.toml": SCRIPT + "messages_file = 3\n[[prompts]]"}, "both `messages`"),
        ({"agent.toml": "[[prompts]]\ntools_file = 3"}, "must be a file's name"),
        ({"agent.toml": "[prompts]\nsystem = 'x'"}, "`prompts` is not valid"),
        ({"agent.toml": ""}, "`prompts` is required"),
        ({"parts/tools.json": "[,]"}, "tools.json is not valid JSON"),
        ({"parts/tools.json": "{}"}, r"`prompts\[0\].tools` is not valid"),
        ({"parts/system.md": "x" * (5 << 20)}, "more than 8388608 bytes"),
    ],
)
def test_a_fault_is_told_with_its_file(tmp_path, changes, reason):
    with pytest.raises(StartError, match=f"agent.toml.*{reason}"):
        read_scripts([saved(tmp_path, FILES | changes)])


def test_text_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(StartError, match=r"system\.md is not UTF-8"):
        read_scripts([saved(tmp_path, FILES, "cp1252")])
