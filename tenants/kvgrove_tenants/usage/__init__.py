"""What each request used: recording it, reporting it and rolling it up."""
