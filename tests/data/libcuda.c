/* A stand-in for NVIDIA's driver, with one device. $STAND_IN_GPU names it, and $STAND_IN_MODE is its compute mode.
   With $STAND_IN_SECOND_GPU, there is another of that name. $STAND_IN_CUDA is its version. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return visible && !strcmp(visible, "-1") ? 100 : 0;
}
int cuDeviceGetCount(int *count) { *count = getenv("STAND_IN_SECOND_GPU") ? 2 : 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    strncpy(name, getenv(device ? "STAND_IN_SECOND_GPU" : "STAND_IN_GPU"), size - 1);
    return 0;
}
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0xab + device, 16); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = atoi(getenv("STAND_IN_MODE")); return 0; }
int cuDriverGetVersion(int *version) {
    *version = getenv("STAND_IN_CUDA") ? atoi(getenv("STAND_IN_CUDA")) : 13000;
    return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) { return usleep(1000000); }
