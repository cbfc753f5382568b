"""An LLM server built around a prompt cache that tenants share fairly and safely."""
