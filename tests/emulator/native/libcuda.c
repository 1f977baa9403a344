/* A stand-in for libcuda.so.1, with just the calls that Triton's launcher makes. */
#include <stddef.h>
#include <stdint.h>

/* The interpreter that loads this library provides these. */
typedef struct PyObject PyObject;
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
PyObject *PyObject_CallFunction(PyObject *callable, const char *format, ...);
void Py_DecRef(PyObject *object);

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_SUPPORTED = 801 };

/* Each EmulatedGpu has one of these. driver.py mirrors it. */
typedef struct {
  PyObject *on_launch;
  uint64_t launches;
  _Bool idle;
} Card;

Card *active_card;

/* A cubin is of no use here. Just before Triton loads one, Python names the handle of its PTX. */
static _Thread_local void *next_handle;
void announce_kernel(void *handle) { next_handle = handle; }

int cuModuleLoadData(void **module, const void *cubin) {
  *module = next_handle;
  next_handle = NULL;
  return *module ? SUCCESS : INVALID_VALUE;
}
int cuModuleGetFunction(void **function, void *module, const char *name) {
  return *function = module, SUCCESS;
}
int cuModuleUnload(void *module) { return SUCCESS; }

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  Card *card = active_card;
  ++card->launches;
  if (card->idle) return SUCCESS;
  /* An exception stays set. Triton's launcher looks for one after this call, and passes it on as it is. */
  int state = PyGILState_Ensure();
  Py_DecRef(PyObject_CallFunction(card->on_launch, "KKK", (unsigned long long)function,
                                  (unsigned long long)config, (unsigned long long)parameters));
  PyGILState_Release(state);
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  /* The numbers are those of CUdevice_attribute, and the values those of an H100. */
  switch (attribute) {
  case 10: return *value = 32, SUCCESS;      /* WARP_SIZE */
  case 12: return *value = 65536, SUCCESS;   /* MAX_REGISTERS_PER_BLOCK */
  case 13: return *value = 1980000, SUCCESS; /* CLOCK_RATE */
  case 16: return *value = 132, SUCCESS;     /* MULTIPROCESSOR_COUNT */
  case 36: return *value = 2619000, SUCCESS; /* MEMORY_CLOCK_RATE */
  case 37: return *value = 5120, SUCCESS;    /* GLOBAL_MEMORY_BUS_WIDTH */
  case 75: return *value = 9, SUCCESS;       /* COMPUTE_CAPABILITY_MAJOR */
  case 76: return *value = 0, SUCCESS;       /* COMPUTE_CAPABILITY_MINOR */
  case 81: return *value = 233472, SUCCESS;  /* MAX_SHARED_MEMORY_PER_MULTIPROCESSOR */
  case 97: return *value = 232448, SUCCESS;  /* MAX_SHARED_MEMORY_PER_BLOCK_OPTIN */
  default: return NOT_SUPPORTED;
  }
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  enum { MAX_THREADS_PER_BLOCK = 0 };
  return *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0, SUCCESS;
}
int cuFuncSetAttribute(void *function, int attribute, int value) { return SUCCESS; }
int cuFuncSetCacheConfig(void *function, int config) { return SUCCESS; }

/* Triton asks only for a pointer's address on the device, which is its address on the host. */
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) {
  return *value = pointer, SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
  return *text = "the emulated driver does not support this call", SUCCESS;
}

static char the_context;
int cuInit(unsigned flags) { return SUCCESS; }
int cuDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { return *device = 0, SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &the_context, SUCCESS; }
int cuCtxGetCurrent(void **context) { return *context = &the_context, SUCCESS; }
int cuCtxSetCurrent(void *context) { return SUCCESS; }
int cuCtxGetDevice(int *device) { return *device = 0, SUCCESS; }

/* The library cannot be unloaded, so it must not make other code believe in a card. */
int cuDeviceGetCount(int *count) { return *count = 0, SUCCESS; }

/* Triton links against these, but only features that are not emulated call them. */
int cuCtxGetLimit(size_t *value, int limit) { return NOT_SUPPORTED; }
int cuCtxSetLimit(int limit, size_t value) { return NOT_SUPPORTED; }
int cuStreamIsCapturing(void *stream, int *status) { return NOT_SUPPORTED; }
