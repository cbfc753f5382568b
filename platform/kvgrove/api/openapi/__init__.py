"""The OpenAPI document, and what each route contributes to it."""
