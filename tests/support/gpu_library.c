// Stands in for libcuda.so.1 or, with -DHIP, for libamdhip64.so. It tells Python of each launch.
// The types come from the vendors' headers, which Triton ships.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

// `sizes` are the grid, the block and the shared bytes. A function's handle is its name.
void (*on_launch)(const char *name, unsigned *sizes, void *stream, int starts_early, void **values);

#ifdef HIP
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

hipError_t hipDriverGetVersion(int *version) { return *version = HIP_VERSION, 0; }

static int succeed(void) { return 0; }

hipError_t hipGetProcAddress(const char *name, void **function, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  if (!strcmp(name, "hipGetDeviceProperties")) *function = hipGetDeviceProperties;
  else if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = succeed;
  return 0;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *card, int device) {
  *card = (hipDeviceProp_t){.gcnArchName = "gfx942", .warpSize = 64, .sharedMemPerBlock = 65536,
                            .maxThreadsPerBlock = 1024, .multiProcessorCount = 304};
  return 0;
}

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  return *function = (hipFunction_t)strdup(name), 0;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute which, hipFunction_t function) {
  return *value = which == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz,
                                 unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                 hipStream_t stream, void **values, void **extra) {
  on_launch((char *)function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, 0, values);
  return 0;
}

#else
#include <cuda.h>

CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, 0; }

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (CUcontext)1, 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  return *value = which == CU_DEVICE_ATTRIBUTE_WARP_SIZE ? 32 : 232448, 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { return *module = (CUmodule)1, 0; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return *function = (CUfunction)strdup(name), 0;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  return *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                        unsigned by, unsigned bz, unsigned shared, CUstream stream, void **values,
                        void **extra) {
  on_launch((char *)function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, 0, values);
  return 0;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **values,
                          void **extra) {
  int starts_early = 0;
  for (unsigned n = 0; n < c->numAttrs; n++) {
    if (c->attrs[n].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      return CUDA_ERROR_NOT_SUPPORTED;
    starts_early = c->attrs[n].value.programmaticStreamSerializationAllowed;
  }
  unsigned sizes[] = {c->gridDimX,  c->gridDimY,  c->gridDimZ,      c->blockDimX,
                      c->blockDimY, c->blockDimZ, c->sharedMemBytes};
  on_launch((char *)function, sizes, c->hStream, starts_early, values);
  return 0;
}
#endif
