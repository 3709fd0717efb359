// The report is the viewer alone.

onAddress(openView);
