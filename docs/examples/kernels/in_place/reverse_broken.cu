__global__ void reverse(float* values, int N) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= N / 2 - 1) return;  // The bug: the middle pair stays.
  float first = values[i];
  values[i] = values[N - 1 - i];
  values[N - 1 - i] = first;
}

void solve(float* values, int N) {
  reverse<<<N / 512 + 1, 256>>>(values, N);
}
