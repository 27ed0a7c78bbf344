// Stands in for libcuda.so.1 and libnvidia-ml.so.1. A GPU's bus id says what it is like:
// "hidden..." is outside CUDA_VISIBLE_DEVICES, "foreign..." is unknown to NVML too, and
// "...nvlink" has native atomics.
#include <cstring>

namespace {
bool Says(const void* id, const char* word) {
  return std::strstr(static_cast<const char*>(id), word);
}
}  // namespace

extern "C" {

int cuDeviceGetByPCIBusId(int* device, const char* id) {
  *device = Says(id, "nvlink");
  return Says(id, "hidden") || Says(id, "foreign");
}

int cuDeviceGetP2PAttribute(int* value, int attribute, int from, int to) {
  *value = attribute != 3 || (from && to);
  return 0;
}

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, const void** device) {
  *device = id;
  return Says(id, "foreign");
}

int nvmlDeviceGetP2PStatus(void* from, void* to, int capability, int* status) {
  *status = capability != 3 || (Says(from, "nvlink") && Says(to, "nvlink")) ? 0 : 5;
  return 0;
}
}
