"""The Neural Turing Machine: its heads, and the step that joins them to a controller."""
