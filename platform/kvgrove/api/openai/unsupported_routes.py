"""The parts of OpenAI's and Anthropic's APIs that are not served, so that a 404 can name them."""

from fnmatch import fnmatchcase

# By the path under /v1, with all that lies below it.
_APIS = {
    "agents": "Agents",
    "assistants": "Assistants",
    "audio": "Audio",
    "batches": "Batches",
    "chat/completions/*": "Stored Completions",
    "chatkit": "ChatKit",
    "complete": "Text Completions",
    "containers": "Containers",
    "conversations": "Conversations",
    "deployments": "Deployments",
    "embeddings": "Embeddings",
    "environments": "Environments",
    "evals": "Evals",
    "files": "Files",
    "fine_tuning": "Fine-tuning",
    "images": "Images",
    "live": "Live",
    "memory_stores": "Memory Stores",
    "messages/batches": "Message Batches",
    "moderations": "Moderations",
    "organization": "Organization",
    "organizations": "Organization",
    "realtime": "Realtime",
    "responses/*/cancel": "Background Responses",
    "responses/compact": "Compaction",
    "skills": "Skills",
    "threads": "Assistants",
    "uploads": "Uploads",
    "vaults": "Vaults",
    "vector_stores": "Vector Stores",
    "videos": "Videos",
}


def unsupported_api(path: str) -> str | None:
    """The name of the API that a path with no route belongs to."""
    found = (
        name for stem, name in _APIS.items() if fnmatchcase(f"{path.rstrip('/')}/", f"/v1/{stem}/*")
    )
    return next(found, None)
