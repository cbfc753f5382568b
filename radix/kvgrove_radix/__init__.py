"""The prompt cache's bookkeeping: a radix tree of KV pages, on integers only."""
