"""Who holds each page, who is charged for it, and whose pages may be evicted."""
