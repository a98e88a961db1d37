// The one function of Windows' bcryptprimitives.dll that Rust's standard library uses.
// It needs no C runtime, which would take the compiler a minute to build.
__declspec(dllimport) unsigned char SystemFunction036(void *buffer, unsigned long size);

__declspec(dllexport) int ProcessPrng(void *data, unsigned long long size) {
  return SystemFunction036(data, (unsigned long)size);
}

int DllMainCRTStartup(void) { return 1; }
