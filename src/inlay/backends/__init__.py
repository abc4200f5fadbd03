"""One folder a vendor. The rest of Inlay reaches them only through `registry`."""
