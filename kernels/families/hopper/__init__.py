"""wgmma, TMA and clusters, for sm_90."""
