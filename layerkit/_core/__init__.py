"""What all ops share: argument checks, the autodiff wrapper and the native kernels."""
