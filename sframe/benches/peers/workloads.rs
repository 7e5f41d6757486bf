// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Real programs that run in this process, so that libunwind can walk their stacks too.

use crate::library::Library;
use crate::LIBRARIES;
use std::ffi::{c_char, c_int, c_void, CStr};
use std::io::Write;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

pub type Workload = Box<dyn FnOnce()>;
type Handle = *mut c_void;

pub fn python() -> Workload {
    const SCRIPT: &CStr = c"
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
for _ in range(8000):
    words = sorted(map(str, range(fib(13))), key=lambda word: word[::-1])
    lengths = {word: len(word) for word in words}
    eval(compile(repr(list(lengths.items())[:20]), 'text', 'eval'))";
    let python = Library::open(&format!("{LIBRARIES}/libpython3.13.so.1"));
    // SAFETY: These are the prototypes of `Python.h`, and the interpreter is started first.
    unsafe {
        python.function::<extern "C" fn(c_int)>(c"Py_InitializeEx")(0);
        let run: extern "C" fn(*const c_char) -> c_int = python.function(c"PyRun_SimpleString");
        Box::new(move || assert_eq!(run(SCRIPT.as_ptr()), 0))
    }
}

/// Returns what makes workloads of `chain.c`, from its two arguments.
pub fn chains(flag: &str) -> impl Fn(i64, i64) -> Workload {
    let path = format!("/tmp/chain{flag}.so");
    let mut clang = Command::new("clang-19")
        .args(["-O2", "-shared", "-fPIC", flag, "-o", &path, "-x", "c", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let input = clang.stdin.take();
    input.unwrap().write_all(include_bytes!("chain.c")).unwrap();
    assert!(clang.wait().unwrap().success());
    // SAFETY: This is the prototype in `chain.c`.
    let run: extern "C" fn(i64, i64) = unsafe { Library::open(&path).function(c"chains") };
    move |times, bytes| Box::new(move || run(times, bytes))
}

/// LLVM optimises the C++ library's regular expressions.
pub fn llvm() -> Workload {
    const SOURCE: &str = "#include <regex>
        bool matches(const char *a, const char *b) { return std::regex_match(a, std::regex(b)); }";
    let mut clang = Command::new("clang++-19")
        .args("-O2 -Xclang -disable-llvm-passes -S -emit-llvm -x c++ -o - -".split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let input = clang.stdin.take();
    input.unwrap().write_all(SOURCE.as_bytes()).unwrap();
    let code = clang.wait_with_output().unwrap().stdout;

    let llvm = Library::open(&format!("{LIBRARIES}/libLLVM-19.so"));
    // SAFETY: These are the prototypes of `llvm-c`, and each handle comes from the call before.
    Box::new(move || unsafe {
        type New = extern "C" fn() -> Handle;
        type Buffer = extern "C" fn(*const u8, usize, *const c_char) -> Handle;
        type Parse = extern "C" fn(Handle, Handle, &mut Handle, &mut *const c_char) -> c_int;
        type Run = extern "C" fn(Handle, *const c_char, Handle, Handle) -> Handle;
        let context = llvm.function::<New>(c"LLVMContextCreate")();
        let copy: Buffer = llvm.function(c"LLVMCreateMemoryBufferWithMemoryRangeCopy");
        let buffer = copy(code.as_ptr(), code.len(), c"code".as_ptr());
        let mut module = null_mut();
        let parse: Parse = llvm.function(c"LLVMParseIRInContext");
        assert_eq!(parse(context, buffer, &mut module, &mut null()), 0);
        let options = llvm.function::<New>(c"LLVMCreatePassBuilderOptions")();
        let run: Run = llvm.function(c"LLVMRunPasses");
        assert!(run(module, c"default<O2>".as_ptr(), null_mut(), options).is_null());
    })
}
