"""The native CPU back end. Its C++ is in native/."""
