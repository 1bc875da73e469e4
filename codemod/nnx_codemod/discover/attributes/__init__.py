"""What Linen did to fields and attributes that an NNX constructor has to do itself."""
