"use strict";

// An unattended screen must not keep showing a patient after the session has expired.
const idleMeta = document.querySelector('meta[name="idle-seconds"]');
let idleTimer;
function resetIdleTimer() {
  clearTimeout(idleTimer);
  if (idleMeta) idleTimer = setTimeout(() => location.assign("/sign-in"), 1000 * idleMeta.content);
}
resetIdleTimer();
addEventListener("activity", resetIdleTimer);

document.querySelector("[data-back]")?.addEventListener("click", (event) => {
  if (history.length > 1) {
    event.preventDefault();
    history.back();
  }
});

document.querySelector("[data-select-all]")?.addEventListener("change", ({ target }) => {
  for (const checkbox of target.form.querySelectorAll('[name="patient"]')) checkbox.checked = target.checked;
});

const busyNotice = document.querySelector("[data-busy]");
async function reloadWhenAnalysed(remainingAttempts) {
  const response = await fetch(busyNotice.dataset.busy);
  if (response.redirected || (response.ok && !(await response.json()))) location.reload();
  else if (remainingAttempts) setTimeout(reloadWhenAnalysed, 300, remainingAttempts - 1);
}
if (busyNotice) reloadWhenAnalysed(600);

document.querySelector("[data-copy]")?.addEventListener("click", async ({ target }) => {
  await navigator.clipboard.writeText(document.getElementById(target.dataset.copy).textContent);
  target.textContent = "Copied";
});
