//! Storage whose handles go stale, instead of dangling, when their value is removed.

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Handle {
    index: u32,
    generation: u32,
}

pub struct Arena<T> {
    slots: Vec<(u32, Option<T>)>,
    free: Vec<u32>,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Arena<T> {
    pub fn insert(&mut self, value: T) -> Handle {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push((0, None));
            self.slots.len() as u32 - 1
        });
        let (generation, slot) = &mut self.slots[index as usize];
        *slot = Some(value);
        Handle { index, generation: *generation }
    }

    pub fn get(&self, handle: Handle) -> Option<&T> {
        let (generation, slot) = self.slots.get(handle.index as usize)?;
        slot.as_ref().filter(|_| *generation == handle.generation)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let (generation, slot) = self.slots.get_mut(handle.index as usize)?;
        slot.as_mut().filter(|_| *generation == handle.generation)
    }

    pub fn remove(&mut self, handle: Handle) {
        if self.get(handle).is_some() {
            self.slots[handle.index as usize] = (handle.generation.wrapping_add(1), None);
            self.free.push(handle.index);
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        (0..).zip(&self.slots).filter_map(|(index, (generation, slot))| {
            Some((Handle { index, generation: *generation }, slot.as_ref()?))
        })
    }
}
