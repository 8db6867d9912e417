import torch


def reference(A, B, C, M, N, K):
    torch.mm(A[: M * K].view(M, K), B[: K * N].view(K, N), out=C[: M * N].view(M, N))
