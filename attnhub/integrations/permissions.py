"""The `allow_int8` of the latest `install()` and `register_diffusers()`. torch.compile guards on these as globals."""

installed = False
diffusers = False
