"""Patterns on S3, against fsspec's own."""

from pipeline import Storage

KEYS = ["a.nc", "ab.nc", ".hidden.nc", "x/a.nc", "x/b.txt", "x/deep/c.nc", "xy/a.nc", "z.zarr/v/0", "odd [1]/é+.nc"]
PATTERNS = [
    "*",
    "*.nc",
    "a?.nc",
    "x*/a.nc",
    "*/*.nc",
    "*/*",
    "*/deep",
    "*/deep/*.nc",
    "**",
    "**/*.nc",
    "x/**",
    "x*/**/*.nc",
]
PATTERNS += ["*.zarr", "**/deep", "[ax]*", "odd [[]1]/*", "nothing/*", "*/nothing"]


def test_a_pattern_finds_what_fsspec_finds(bucket):
    storage = Storage(bucket.storage)
    for key in KEYS:
        storage.write(f"{bucket.url}/top/{key}", key.encode())
    for pattern in PATTERNS:
        theirs = bucket.fs.glob(f"{bucket.url}/top/{pattern}", detail=True)
        expected = {f"s3://{name}": (info["type"] == "directory", info["size"]) for name, info in theirs.items()}
        found = storage.glob(f"{bucket.url}/top/{pattern}")
        assert {entry.url: (entry.is_folder, entry.size) for entry in found} == expected, pattern
    (entry,) = storage.glob(f"{bucket.url}/*/ab.*")
    assert entry == storage.stat(entry.url)
