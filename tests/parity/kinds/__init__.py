"""One module for each kind of subject. Each lists its cases, and says how to pack and train them."""
