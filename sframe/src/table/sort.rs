// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! A heap sort. The sorts of `core` can panic, and use kilobytes of stack.

use super::super::elf::Interrupted;

/// Sorts `items`, calling `checkpoint` now and then.
pub(super) fn sort<T: Copy + Ord>(
    items: &mut [T],
    mut checkpoint: impl FnMut() -> Result<(), Interrupted>,
) -> Result<(), Interrupted> {
    if items
        .iter()
        .zip(items.get(1..).unwrap_or_default())
        .all(|(item, next)| item <= next)
    {
        return Ok(());
    }
    let mut pause = |step: usize| {
        if step & 0xfff == 0 {
            checkpoint()
        } else {
            Ok(())
        }
    };
    for root in (0..items.len() >> 1).rev() {
        pause(root)?;
        sift_down(items, root);
    }
    let mut heap = items;
    while let [largest, .., last] = heap {
        core::mem::swap(largest, last);
        let [rest @ .., _] = heap else { break };
        heap = rest;
        pause(heap.len())?;
        sift_down(heap, 0);
    }
    Ok(())
}

fn sift_down<T: Copy + Ord>(heap: &mut [T], mut hole: usize) {
    let Some(&item) = heap.get(hole) else { return };
    loop {
        let left = hole << 1 | 1;
        let (child, value) = match heap.get(left..) {
            Some([first, second, ..]) if second > first => (left.wrapping_add(1), *second),
            Some([first, ..]) => (left, *first),
            _ => (hole, item),
        };
        let Some(place) = heap.get_mut(hole) else {
            return;
        };
        *place = value.max(item);
        if value <= item {
            return;
        }
        hole = child;
    }
}
