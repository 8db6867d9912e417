def reference(values):
    values.copy_(values.flip(0))
