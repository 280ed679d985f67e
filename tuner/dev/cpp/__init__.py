"""The benchmark of the exported C++ library: python -m gemmtune.tuner.dev.cpp"""
