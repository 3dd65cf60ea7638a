"""Bytes at URLs: local disks, S3 and whatever else fsspec reaches."""
