"""Where bytes come from: the local disk or an object store, and the cache folder."""
