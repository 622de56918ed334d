"""The proxy: a call waits for its permit, goes to the upstream, and gets its answer."""
