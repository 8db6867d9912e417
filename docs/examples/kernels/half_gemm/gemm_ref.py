def reference(A, B, C, M, N, K, alpha, beta):
    a, b, c = A[: M * K].view(M, K), B[: K * N].view(K, N), C[: M * N].view(M, N)
    c.addmm_(a, b, alpha=alpha, beta=beta)
