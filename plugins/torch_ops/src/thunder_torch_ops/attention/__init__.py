"""What executors of `scaled_dot_product_attention` share: eager's choice of kernel, its limits, and layouts."""
