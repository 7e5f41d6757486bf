// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! The library beside its peers, on the stacks of real programs. `cargo xtask bench --only native`
//! runs this in the toolchain root, which has the x86-64 libraries that it needs.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../../tests/library/support/sframe.rs"]
mod encoder;
mod library;
mod libsframe;
mod process;
mod tables;
mod walks;
mod workloads;

use process::Process;

const LIBRARIES: &str = "/usr/lib/x86_64-linux-gnu";

fn main() {
    let workloads = [("Python", workloads::python()), ("LLVM", workloads::llvm())];
    let plain = workloads::chains("-fomit-frame-pointer");
    let framed = workloads::chains("-fno-omit-frame-pointer");
    let process = Process::current();
    for (times, bytes) in [(1_000_000, 1 << 14), (10_000, 1 << 22)] {
        println!(
            "Walks of random chains, each of which writes {} KiB",
            bytes >> 10
        );
        walks::profile(&process, walks::BY_TABLES, plain(times, bytes));
        walks::profile(&process, walks::BY_POINTERS, framed(times, bytes));
    }
    let mut stacks = Vec::new();
    for (name, workload) in workloads {
        println!("Walks in {name}");
        stacks.extend(walks::profile(&process, walks::BY_TABLES, workload));
    }

    for name in ["/libc.so", "/libpython", "/libLLVM"] {
        let object = process.objects.iter().find(|it| it.path.contains(name));
        let object = object.unwrap();
        println!("{}", object.path.rsplit('/').next().unwrap());
        // The rule of a return address is that of the byte before it.
        let own = |stack: &Vec<u64>| -> Vec<u64> {
            let addresses = (0..)
                .zip(stack)
                .map(|(frame, pc)| pc - u64::from(frame != 0));
            let inside = addresses.filter(|address| object.text.contains(address));
            inside.map(|address| address - object.bias).collect()
        };
        let own: Vec<_> = stacks.iter().map(own).filter(|it| !it.is_empty()).collect();
        tables::size(object);
        tables::first_stacks(object, &own);
        tables::lookups(object, own.concat());
    }
}
