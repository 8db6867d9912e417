def reference(values, total, N):
    total[0] = values[:N].sum()
