// Follows the user's source. It calls a function of any linkage on arguments packed into 8-byte slots, and asks this
// library's own copy of the CUDA runtime whether a launch failed, which no other copy can see.
#include <cstring>
#include <type_traits>
#include <utility>

#include <cuda_runtime.h>

namespace opbench_shim {

template <class T>
T unpack(const char* slot) {
  T value;
  std::memcpy(static_cast<void*>(&value), slot, sizeof(T));
  return value;
}

template <class Result, class... Parameters, std::size_t... Index>
void apply(Result (*function)(Parameters...), const char* slots, std::index_sequence<Index...>) {
  function(unpack<Parameters>(slots + 8 * Index)...);
}

template <class Result, class... Parameters>
const char* call(Result (*function)(Parameters...), const char* slots) {
  apply(function, slots, std::index_sequence_for<Parameters...>{});
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// The size of a scalar, or minus the size of what a pointer points to; 0 where that has none.
template <class T>
constexpr int size_code() {
  if constexpr (!std::is_pointer_v<T>) {
    return sizeof(T);
  } else if constexpr (std::is_void_v<std::remove_pointer_t<T>> || std::is_same_v<T, cudaStream_t>) {
    return 0;
  } else {
    return -static_cast<int>(sizeof(std::remove_pointer_t<T>));
  }
}

// Whether the compiler, which knows every macro, sees the sizes that the parser saw.
template <int... Codes, class Result, class... Parameters>
constexpr bool has_sizes(Result (*)(Parameters...)) {
  return std::is_same_v<std::integer_sequence<int, Codes...>, std::integer_sequence<int, size_code<Parameters>()...>>;
}

}  // namespace opbench_shim
