// The CUDA calls of the host code that the CuTe DSL compiles. The DSL's runtime library exports them under these names.
// emulator/check/host_code.py puts these ahead of those, and sets the handler. Nothing else calls them.
#include <cstdint>

using Word = uint64_t;

extern "C" {

__attribute__((visibility("default"))) int (*warpsmith_cuda_handler)(const char* name, const Word* arguments);

// Each argument is an integer or a pointer, and no call has more than fifteen. The handler ignores the rest.
#define CALL(name)                                                                                                   \
  __attribute__((visibility("default"))) int _##name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, \
                                                     Word i, Word j, Word k, Word l, Word m, Word n, Word o) {       \
    const Word arguments[] = {a, b, c, d, e, f, g, h, i, j, k, l, m, n, o};                                          \
    return warpsmith_cuda_handler(#name, arguments);                                                                 \
  }

// clang-format off
CALL(cuDeviceGet) CALL(cuKernelGetAttribute) CALL(cuLibraryGetGlobal) CALL(cuLibraryGetKernel)
CALL(cuLibraryGetKernelCount) CALL(cuLibraryGetManaged) CALL(cuLibraryGetModule) CALL(cuLibraryGetUnifiedFunction)
CALL(cuLibraryLoadData) CALL(cuLibraryLoadFromFile) CALL(cuLibraryUnload) CALL(cuTensorMapEncodeTiled)
CALL(cudaDeviceGetAttribute) CALL(cudaDeviceSynchronize) CALL(cudaEventCreate) CALL(cudaEventDestroy)
CALL(cudaEventElapsedTime) CALL(cudaEventRecord) CALL(cudaFree) CALL(cudaFreeAsync) CALL(cudaFreeHost)
CALL(cudaFuncSetAttribute) CALL(cudaGetDevice) CALL(cudaGetDeviceCount) CALL(cudaGetDeviceProperties)
CALL(cudaGraphDestroy) CALL(cudaGraphExecDestroy) CALL(cudaGraphInstantiate) CALL(cudaGraphLaunch)
CALL(cudaKernelSetAttributeForDevice) CALL(cudaLaunchKernel) CALL(cudaLaunchKernelEx) CALL(cudaLibraryGetGlobal)
CALL(cudaLibraryGetKernel) CALL(cudaLibraryGetKernelCount) CALL(cudaLibraryGetManaged)
CALL(cudaLibraryGetUnifiedFunction) CALL(cudaLibraryLoadData) CALL(cudaLibraryLoadFromFile) CALL(cudaLibraryUnload)
CALL(cudaMalloc) CALL(cudaMallocAsync) CALL(cudaMallocHost) CALL(cudaMallocManaged) CALL(cudaMemcpy)
CALL(cudaMemcpyAsync) CALL(cudaMemset) CALL(cudaMemsetAsync) CALL(cudaOccupancyMaxActiveBlocksPerMultiprocessor)
CALL(cudaProfilerStart) CALL(cudaProfilerStop) CALL(cudaSetDevice) CALL(cudaStreamAddCallback)
CALL(cudaStreamBeginCapture) CALL(cudaStreamCreate) CALL(cudaStreamDestroy) CALL(cudaStreamEndCapture)
CALL(cudaStreamSynchronize) CALL(cudaStreamWaitEvent)
CALL(cuEventCreate) CALL(cuEventDestroy_v2) CALL(cuEventElapsedTime_v2) CALL(cuEventQuery) CALL(cuEventRecord)
CALL(cuEventRecordWithFlags) CALL(cuEventSynchronize) CALL(cuTensorMapEncodeIm2col) CALL(cuTensorMapEncodeIm2colWide)
CALL(cuTensorMapReplaceAddress) CALL(cudaEventCreateWithFlags) CALL(cudaEventQuery) CALL(cudaEventRecordWithFlags)
CALL(cudaEventSynchronize) CALL(cudaGraphAddKernelNode) CALL(cudaGraphCreate) CALL(cudaGraphKernelNodeGetAttribute)
CALL(cudaGraphKernelNodeSetAttribute) CALL(cudaMemcpy3D) CALL(cudaMemcpy3DAsync)
// clang-format on

#undef CALL

    // With TVM-FFI the host code loads its kernels through these two. The DSL's own ask the real runtime for its
    // devices.
    __attribute__((visibility("default"))) int cuda_dialect_init_library_once(void** library, int (*init)(void**),
                                                                              int (*load)(void**, int device),
                                                                              void (*raise)(const char*, const char*)) {
  if (*library) return 0;
  void* loaded = nullptr;
  int status = init(&loaded);
  if (!status && load) status = load(&loaded, 0);
  if (!status) *library = loaded;
  else if (raise) raise("RuntimeError", "warpsmith could not load the kernel");
  return status;
}

__attribute__((visibility("default"))) void cuda_dialect_unload_library_once(void** library) { *library = nullptr; }
}
