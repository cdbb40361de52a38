// These convert to whatever type a kernel's parameter has, so that its entry point need not spell the types.
#pragma once

namespace emulator {

struct Pointer {
  void* data;
  template <class T>
  operator T*() const { return static_cast<T*>(data); }
};

struct Reference {
  void* data;
  template <class T>
  operator T&() const { return *static_cast<T*>(data); }
};

}  // namespace emulator
