"""Calls in flight: their places in this process, and the leases on those in a shared store."""
