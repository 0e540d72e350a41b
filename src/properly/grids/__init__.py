"""Scoring NetCDF files and Zarr stores, for the command line."""
