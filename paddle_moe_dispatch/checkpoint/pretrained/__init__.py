"""The MoE blocks of Hugging Face models, as NumPy arrays. Nothing here imports a layer."""
