// A stack to run on, and switching between stacks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

#ifdef __x86_64__
// swapcontext would make a system call at every switch.
extern "C" void megafp4_switch_stack(void** save, void* resume);
asm(".pushsection .text\n"
    ".hidden megafp4_switch_stack\n"
    ".globl megafp4_switch_stack\n"
    "megafp4_switch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "ret\n"
    ".popsection");
#else
#include <ucontext.h>
#endif

namespace megafp4::emulator {

class Fiber {
 public:
  // The calling thread's own stack.
  Fiber() = default;

  // `entry` must call `arrived` first, and never return.
  explicit Fiber(void (*entry)()) : stack_(new char[kStackBytes]), bottom_(stack_.get()), size_(kStackBytes) {
#ifdef __x86_64__
    // Six saved registers, the address to return to, and the slot that keeps the entry's frame aligned.
    void** frame = reinterpret_cast<void**>(stack_.get() + kStackBytes) - 8;
    for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<void*>(entry) : nullptr;
    context_ = frame;
#else
    getcontext(&context_);
    context_.uc_stack = {stack_.get(), 0, kStackBytes};
    makecontext(&context_, entry, 0);
#endif
  }

  void switch_to(Fiber& next) {
    [[maybe_unused]] void* fake_stack = nullptr;
    previous_ = this;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&fake_stack, next.bottom_, next.size_);
#endif
#ifdef __x86_64__
    megafp4_switch_stack(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
    arrived(fake_stack);
  }

  static void arrived([[maybe_unused]] void* fake_stack = nullptr) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(fake_stack, &previous_->bottom_, &previous_->size_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 120 * 1024 + 64;
  static inline Fiber* previous_ = nullptr;

  std::unique_ptr<char[]> stack_;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
#ifdef __x86_64__
  void* context_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace megafp4::emulator
