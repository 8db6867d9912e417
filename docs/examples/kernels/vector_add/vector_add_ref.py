def reference(A, B):
    return A + B
