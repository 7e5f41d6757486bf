// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! Marks the code where stacks begin, which toolchains describe wrongly or not at all.

use super::super::arch::Arch;
use super::super::code;
use super::super::elf::{File, Role};
use super::super::rule::{Rule, Value};
use super::super::stack::Source;
use super::super::storage::Allocator;
use super::super::Error;
use super::compile::{Compiler, PEEK_WORK};
use super::intern::GAP;
use super::spans::{merge, Span};
use super::Action;
use core::ops::Range;

/// More than the entry code of any C library.
const ENTRY_CODE_BYTES: usize = 256;

/// Where the function that covers the first of `spans` ends.
fn function_end(spans: &[Span]) -> Option<u32> {
    let (_, later) = spans.split_first().filter(|(span, _)| span.rule != GAP)?;
    later
        .iter()
        .find(|span| span.first || span.rule == GAP)
        .map(|span| span.start)
}

impl<A: Allocator, F: File> Compiler<'_, A, F> {
    #[inline(never)]
    pub(super) fn patch(&mut self, spans: &mut A::Buffer<Span>) -> Result<(), Error> {
        let role = self.layout.role(self.file)?;
        if role.may_hold_libc {
            if let Some(range) = self.find_fiber_start(spans)? {
                self.overlay(spans, range, Action::Outermost)?;
            }
        }
        self.mark_entry(spans, role)
    }

    /// Gives `range` one action, credited to whichever section covers it.
    fn overlay(
        &mut self,
        spans: &mut A::Buffer<Span>,
        range: Range<u32>,
        action: Action,
    ) -> Result<(), Error> {
        if range.is_empty() {
            return Ok(());
        }
        let rules = &mut self.rules;
        let rule = rules.number(&action, Some(&Default::default()), Source::None)?;
        let patch = [
            Span {
                rule,
                ..Span::gap(range.start)
            },
            Span::gap(range.end),
        ];
        *spans = merge::<A>(self.file, [&patch, spans], |[patch, under]| {
            match patch.rule {
                GAP => Ok(under.rule),
                _ => Ok(rules.with_source(rule, rules.get(under.rule).source)?),
            }
        })?;
        Ok(())
    }

    fn mark_entry(&mut self, spans: &mut A::Buffer<Span>, role: Role) -> Result<(), Error> {
        let (arch, entry) = (self.layout.arch(), self.layout.entry());
        if entry >= self.range.end
            || entry.saturating_add(ENTRY_CODE_BYTES as u64) <= self.range.start
        {
            return Ok(());
        }
        let text = self
            .layout
            .text_at(entry)
            .filter(|_| entry != 0 && (role.program || role.standalone));
        let (Some(text), Ok(start)) = (text, u32::try_from(entry.wrapping_sub(self.base))) else {
            return Ok(());
        };
        let mut code = [0; ENTRY_CODE_BYTES];
        let code = text.peek(self.file, &mut code)?;
        // Only its code tells a dynamic linker from a library that needs no other.
        if !role.program && !code::starts_process(arch, code) {
            return Ok(());
        }
        let started = spans.iter().take_while(|span| span.start <= start).count();
        let after = |len: usize| start.saturating_add(len as u32);
        let Some(end) = spans.get(started.wrapping_sub(1)..).and_then(function_end) else {
            let next = spans.get(started).map_or(u32::MAX, |span| span.start);
            let end = after(code::entry_size(arch, code)).min(next);
            return self.overlay(spans, start..end, Action::Outermost);
        };
        self.overlay(spans, start..end, Action::Outermost)?;
        // glibc's `_start` ends with a stub that is called in place of `main`.
        match code::aarch64::main_stub(code)
            .filter(|stub| arch == Arch::Aarch64 && after(stub.end) <= end)
        {
            Some(stub) => {
                let leaf = Rule::new(arch.sp(), 0, Value::Same, Value::Same);
                self.overlay(
                    spans,
                    after(stub.start)..after(stub.end),
                    Action::Step(leaf),
                )
            }
            None => Ok(()),
        }
    }

    /// Finds the function that `makecontext` makes a fiber return to. No call precedes it, so the
    /// range starts a little early, where a walk looks up a return address.
    fn find_fiber_start(&mut self, spans: &[Span]) -> Result<Option<Range<u32>>, Error> {
        let arch = self.layout.arch();
        let (sizes, lead) = match arch {
            Arch::X86_64 => (20..=40, 1),
            Arch::Aarch64 => (12..=16, 2),
        };
        let mut rest = spans;
        while let [span, later @ ..] = rest {
            let end = if span.first { function_end(rest) } else { None };
            rest = later;
            let Some(end) = end.filter(|end| sizes.contains(&end.wrapping_sub(span.start))) else {
                continue;
            };
            // Its rows say either nothing or that it is outermost, so one of them lasts to the end.
            let plain = later
                .iter()
                .take_while(|next| next.start < end)
                .all(|next| next.rule == span.rule);
            let Some(text) = self
                .layout
                .text_at(self.base.wrapping_add(span.start.into()))
                .filter(|_| plain)
            else {
                continue;
            };
            self.charge(PEEK_WORK)?;
            if code::ends_fiber(arch, text.peek(self.file, &mut [0; 16])?) {
                return Ok(Some(span.start.saturating_sub(lead)..end));
            }
        }
        Ok(None)
    }
}
