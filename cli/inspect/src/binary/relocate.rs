//! Does for the unwind sections of an object file what a linker would.

use std::borrow::Cow;

use object::{
    Object, ObjectKind, ObjectSection, ObjectSymbol, RelocationKind, RelocationTarget, SectionIndex,
};

use super::{Contents, Elf, ElfSection, Refusal};

/// Where the sections of a file are.
pub(super) struct Addresses {
    /// By section index. `None` in a linked file, whose headers say it.
    assigned: Option<Vec<u64>>,
}

impl Addresses {
    pub fn new(elf: &Elf<'_>) -> Self {
        /// Keeps sections apart and off address 0, where a field without a relocation may point.
        const GAP: u64 = 64;
        let assigned = (elf.kind() == ObjectKind::Relocatable).then(|| {
            let mut assigned = vec![0; elf.elf_section_table().len()];
            let mut next = GAP;
            for section in elf.sections() {
                assigned[section.index().0] = next;
                let size = section.data().map_or(0, <[u8]>::len) as u64;
                next += size.next_multiple_of(GAP) + GAP;
            }
            assigned
        });
        Self { assigned }
    }

    pub fn is_object(&self) -> bool {
        self.assigned.is_some()
    }

    /// What to add to the value of a symbol in a section.
    pub fn base(&self, section: SectionIndex) -> u64 {
        let assigned = self.assigned.as_deref().unwrap_or_default();
        assigned.get(section.0).copied().unwrap_or(0)
    }

    pub fn of(&self, section: &ElfSection<'_, '_>) -> u64 {
        match self.assigned {
            Some(_) => self.base(section.index()),
            None => section.address(),
        }
    }

    pub fn load<'a>(
        &self,
        elf: &Elf<'a>,
        section: &ElfSection<'a, '_>,
    ) -> Result<Contents<'a>, Refusal> {
        let address = self.of(section);
        let mut bytes = Cow::Borrowed(section.data()?);
        // Those that `--emit-relocs` leaves in a linked file have been applied.
        for (offset, relocation) in section.relocations().filter(|_| self.is_object()) {
            let RelocationTarget::Symbol(symbol) = relocation.target() else {
                continue;
            };
            let origin = match relocation.kind() {
                RelocationKind::Absolute => 0,
                RelocationKind::Relative => address.wrapping_add(offset),
                _ => continue,
            };
            let symbol = elf.symbol_by_index(symbol)?;
            let value = (symbol.section_index().map_or(0, |index| self.base(index)))
                .wrapping_add(symbol.address())
                .wrapping_add_signed(relocation.addend())
                .wrapping_sub(origin);
            let size = usize::from(relocation.size() / 8);
            let field = bytes.to_mut().get_mut(offset as usize..);
            field
                .and_then(|field| field.get_mut(..size))
                .ok_or_else(|| Refusal::Damaged("a relocation lies outside its section".into()))?
                .copy_from_slice(&value.to_le_bytes()[..size]);
        }
        Ok(Contents { address, bytes })
    }
}
