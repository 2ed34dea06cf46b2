"""Readers for the formats that store arrays: NPY, NPZ, JSON, MAT, HDF5, NetCDF and Matrix Market."""
