"""Immutable stores, their partitions and their manifests.

| Subject | Files |
|---|---|
| Records and results | `cache.py`, `store.py`, `inventory.py` |
| Local files in keys | `sources.py`, then `places.py` and `ledger.py` |
| What a cache holds | `contents.py`, `lineage.py`, `tags.py` |
| Looking after it | `collect.py`, `leases.py`, `verify.py`, `publish.py` |
"""
