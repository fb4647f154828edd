"""Attention through cuDNN for Thunder."""
