"""Where bytes are kept: folders, buckets and other stores."""
