/* A stand-in for NVML and for the CUDA driver. Its state is in files below FOLDER:
 *
 *   count           the number of devices; without it, every listing fails
 *   refuse-CALL     that checkpoint call fails
 *   delay-CALL      that checkpoint call makes the file `delayed`, and waits until this one is gone
 *   pid-offset      added to each pid that NVML reports, as if the worker were in a container
 *   calls           each checkpoint call that succeeded
 *   N/name, N/mem   device N; instance I of a MIG device N is the device 10 * (N + 1) + I
 *   N/utilisation, N/energy, N/ecc, N/instances, N/lost
 *   N/unplugged     the driver no longer counts the device, and the later ones move up
 *   N/xid           an error that is waiting to be reported
 *   N/link.L        the device at the other end of link L
 *   N/use.PID       the bytes that a process has on the device
 */
#include <fcntl.h>
#include <glob.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL, TIMEOUT = 10, LOST = 15, UNKNOWN = 999 };
enum { XID_EVENT = 8, LONGEST = 4096 };

/* A handle is the device's number plus one. */
typedef uintptr_t device;
typedef unsigned long long u64;
struct memory { unsigned version; u64 total, reserved, free, used; };
struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; };
struct process { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; };
struct event { device device; u64 type, data; unsigned gpu_instance, compute_instance; };

static const char *file_of(device handle, const char *name) {
    static __thread char path[LONGEST];
    snprintf(path, sizeof path, FOLDER "/%d/%s", (int)handle - 1, name);
    return path;
}

static long long number_in(const char *path) {
    long long number = -1;
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%lld", &number) != 1) number = -1;
    if (file) fclose(file);
    return number;
}

static int report(device handle, const char *name, u64 *value) {
    long long number = number_in(file_of(handle, name));
    *value = number < 0 ? 0 : number;
    if (access(file_of(handle, "lost"), F_OK) == 0) return LOST;
    return number < 0 ? NOT_SUPPORTED : OK;
}

static int is_unplugged(device handle) { return access(file_of(handle, "unplugged"), F_OK) == 0; }

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    long long number = number_in(FOLDER "/count");
    *count = number;
    for (device handle = 1; (long long)handle <= number; handle++) *count -= is_unplugged(handle);
    return number < 0 ? UNKNOWN : OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *handle) {
    for (*handle = 1; is_unplugged(*handle) || index-- > 0;) ++*handle;
    return access(file_of(*handle, "lost"), F_OK) == 0 ? LOST : OK;
}

int nvmlDeviceGetName(device handle, char *name, unsigned size) {
    int file = open(file_of(handle, "name"), O_RDONLY);
    ssize_t length = read(file, name, size - 1);
    close(file);
    return length < 0 ? UNKNOWN : OK;
}

int nvmlDeviceGetUUID(device handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s-%08d", handle > 10 ? "MIG" : "GPU", (int)handle - 1);
    return OK;
}

/* The files are numbered in another order than the devices, as on real hosts. */
int nvmlDeviceGetMinorNumber(device handle, unsigned *minor) {
    *minor = 10 - handle;
    return OK;
}

int nvmlDeviceGetPciInfo_v3(device handle, struct pci *pci) {
    pci->bus = 0xe0 + handle - 1;
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(device handle, unsigned *count, struct process *list) {
    glob_t files = {0};
    unsigned found = 0, room = *count;
    glob(file_of(handle, "use.*"), 0, NULL, &files);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        int pid = atoi(strrchr(files.gl_pathv[i], '.') + 1);
        long long bytes = number_in(files.gl_pathv[i]);
        if (bytes < 0 || getpgid(pid) < 0) continue;
        if (number_in(FOLDER "/pid-offset") > 0) pid += number_in(FOLDER "/pid-offset");
        if (found < room) list[found] = (struct process){pid, bytes, ~0u, ~0u};
        found++;
    }
    globfree(&files);
    *count = found;
    return found > room ? TOO_SMALL : OK;
}

int nvmlDeviceGetMemoryInfo_v2(device handle, struct memory *memory) {
    struct process list[64];
    unsigned count = 64;
    nvmlDeviceGetComputeRunningProcesses_v3(handle, &count, list);
    while (count > 0) memory->used += list[--count].bytes;
    return report(handle, "mem", &memory->total);
}

int nvmlDeviceGetUtilizationRates(device handle, unsigned *rates) {
    u64 percent;
    int status = report(handle, "utilisation", &percent);
    rates[0] = percent;
    return status;
}

int nvmlDeviceGetTotalEnergyConsumption(device handle, u64 *millijoules) {
    return report(handle, "energy", millijoules);
}

int nvmlDeviceGetTotalEccErrors(device handle, int kind, int counter, u64 *count) {
    return kind == 1 && counter == 0 ? report(handle, "ecc", count) : NOT_SUPPORTED;
}

int nvmlDeviceGetMigMode(device handle, unsigned *current, unsigned *pending) {
    *current = *pending = number_in(file_of(handle, "instances")) >= 0;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(device handle, unsigned *count) {
    *count = 7;
    return handle <= 10 ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(device handle, unsigned index, device *instance) {
    *instance = 10 * handle + index + 1;
    return index < number_in(file_of(handle, "instances")) ? OK : NOT_FOUND;
}

static long long peer_of(device handle, unsigned link) {
    char name[16];
    snprintf(name, sizeof name, "link.%u", link);
    return number_in(file_of(handle, name));
}

int nvmlDeviceGetNvLinkState(device handle, unsigned link, int *is_active) {
    *is_active = peer_of(handle, link) >= 0;
    return OK;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(device handle, unsigned link, struct pci *pci) {
    return nvmlDeviceGetPciInfo_v3(peer_of(handle, link) + 1, pci);
}

int nvmlEventSetCreate(void **set) {
    *set = calloc(1, sizeof(u64));
    return OK;
}

int nvmlEventSetFree(void *set) {
    free(set);
    return OK;
}

int nvmlDeviceGetSupportedEventTypes(device handle, u64 *types) {
    *types = handle <= 10 ? XID_EVENT : 0;
    return OK;
}

int nvmlDeviceRegisterEvents(device handle, u64 types, u64 *set) {
    if (types & XID_EVENT) *set |= 1ull << handle;
    return OK;
}

int nvmlEventSetWait_v2(u64 *set, struct event *event, unsigned millis) {
    for (unsigned waited = 0; waited <= millis; waited += 10, usleep(10000)) {
        for (device handle = 1; handle <= 10; handle++) {
            long long xid = *set >> handle & 1 ? number_in(file_of(handle, "xid")) : -1;
            if (xid < 0) continue;
            unlink(file_of(handle, "xid"));
            *event = (struct event){handle, XID_EVENT, xid, ~0u, ~0u};
            return OK;
        }
    }
    return TIMEOUT;
}

/* What tests/real_gpu.py needs of CUDA, on device 0. Only the first byte of its memory is kept. */
static unsigned char first_byte;

static int store(const char *name, u64 value) {
    FILE *file = fopen(file_of(1, name), "w");
    return file && fprintf(file, "%llu", value) > 0 && fclose(file) == 0 ? OK : UNKNOWN;
}

/* A device whose file is hidden has become /dev/null, from which nothing can be read. */
int cuInit(void) {
    char byte;
    int file = open("/dev/nvidia9", O_RDONLY);
    int is_hidden = file >= 0 && read(file, &byte, 1) == 0;
    close(file);
    return is_hidden ? NOT_FOUND : OK;
}

int cuDevicePrimaryCtxRetain(void) { return OK; }
int cuCtxSetCurrent(void) { return OK; }

int cuMemAlloc_v2(u64 *address, size_t size) {
    char name[32];
    snprintf(name, sizeof name, "use.%d", getpid());
    *address = 0;
    return store(name, size) || store("utilisation", 0);
}

int cuMemsetD8_v2(u64 address, unsigned char value) {
    if (address == 0) first_byte = value;
    return OK;
}

int cuCtxSynchronize(void) {
    static u64 millijoules;
    int status = store("utilisation", 90) || store("energy", millijoules += 1000);
    usleep(50000);
    return status;
}

int cuMemcpyDtoH_v2(unsigned char *byte) {
    *byte = first_byte;
    return OK;
}

#ifndef OLD_DRIVER
static int is_stopped(int pid) {
    char path[64], state = 'T';
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    if (file && fscanf(file, "%*d %*s %c", &state) != 1) state = 'T';
    if (file) fclose(file);
    return state == 'T';
}

/* Renames the process's files on every device. The real calls hang on a stopped process. */
static int advance(const char *call, int pid, const char *from, const char *to) {
    char old_name[64], new_name[64], old_path[LONGEST];
    snprintf(old_path, sizeof old_path, FOLDER "/delay-%s", call);
    for (; access(old_path, F_OK) == 0; usleep(10000)) close(creat(FOLDER "/delayed", 0666));
    snprintf(old_path, sizeof old_path, FOLDER "/refuse-%s", call);
    if (is_stopped(pid) || access(old_path, F_OK) == 0) return UNKNOWN;
    snprintf(old_name, sizeof old_name, "%s.%d", from, pid);
    snprintf(new_name, sizeof new_name, "%s.%d", to, pid);
    int renamed = 0;
    for (device handle = 1; handle <= 10; handle++) {
        strcpy(old_path, file_of(handle, old_name));
        renamed += rename(old_path, file_of(handle, new_name)) == 0;
    }
    FILE *calls = renamed ? fopen(FOLDER "/calls", "a") : NULL;
    if (!calls) return UNKNOWN;
    fprintf(calls, "%s\n", call);
    fclose(calls);
    return OK;
}

int cuCheckpointProcessLock(int pid) { return advance("lock", pid, "use", "use"); }
int cuCheckpointProcessCheckpoint(int pid) { return advance("checkpoint", pid, "use", "moved"); }
int cuCheckpointProcessRestore(int pid) { return advance("restore", pid, "moved", "use"); }
int cuCheckpointProcessUnlock(int pid) { return advance("unlock", pid, "use", "use"); }
#endif
