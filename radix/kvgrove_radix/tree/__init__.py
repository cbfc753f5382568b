"""The radix tree, and the hashes by which its pages are known."""
